# AGeM on ResNet-50, at 1024 px and three scales. Until you train it, this equals GeM.
model:
  backbone: resnet50
  weights: timm/resnet50.tv_in1k
  pooling: attention
