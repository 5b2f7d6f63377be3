# torchvision's ResNet-18.
name: resnet18
