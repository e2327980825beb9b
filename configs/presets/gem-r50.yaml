# The reference protocol, for parity with cirtorch: exact shapes, no whitening, no re-ranking.
model:
  backbone: resnet50
  weights: timm/resnet50.tv_in1k
  pooling: gem
  p: 3
whiten:
  method: none
search:
  rerank: none
