# 4,000 training and 1,000 test digits from MNIST, inside the package.
name: mnist_sample
