# The default: attention-aware GeM and the class token of DINOv2-B.
model:
  backbone: vit_base_patch14_reg4_dinov2
  pooling: attention
