# Two convolutions and two linear layers, with dropout.
name: convnet
