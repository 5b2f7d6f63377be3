# CIFAR-100, with its fine labels.
name: cifar100
