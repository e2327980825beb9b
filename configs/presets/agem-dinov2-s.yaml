# The cheapest preset: attention-aware GeM and the class token of DINOv2-S.
model:
  backbone: vit_small_patch14_dinov2
  pooling: attention
