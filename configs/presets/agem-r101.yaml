# The paper's architecture: ResNet-101 at 1024 px and three scales.
# The weights are ImageNet's. Until you train it, the attention is neutral and this equals GeM.
model:
  backbone: resnet101
  weights: timm/resnet101.tv_in1k
  pooling: attention
extract:
  step: 32 # few distinct shapes, so that a GPU gets full batches
