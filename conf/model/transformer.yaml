# A GPT of four blocks, for dataset=text. On images it reads patches.
name: transformer
