# torchvision's ResNet-50.
name: resnet50
