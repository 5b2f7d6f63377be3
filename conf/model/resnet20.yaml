# The CIFAR network of He et al. (2016), with 0.27 million parameters.
name: resnet20
