# All of MNIST.
name: mnist
