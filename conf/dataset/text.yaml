# Made-up padded lines of tokens, for model=transformer.
name: text
samples: 4096
test_samples: 512
