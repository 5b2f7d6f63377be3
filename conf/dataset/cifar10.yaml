# CIFAR-10.
name: cifar10
