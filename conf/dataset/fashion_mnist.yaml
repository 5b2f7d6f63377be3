# Fashion-MNIST.
name: fashion_mnist
