# torchvision's VGG-16.
name: vgg16
