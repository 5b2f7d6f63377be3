# Noisy copies of one random image for each class.
name: synthetic
samples: 4096
test_samples: 512
shape: [3, 32, 32]
classes: 10
