# The published AGeM recipe (Gu, Li and Xie, 2018), for one GPU. It has not been run here.
# It needs `agem datasets fetch` of sfm120k, roxford5k and rparis6k, in the working directory.
# Values marked "unconfirmed" were not checked against the paper.
preset: agem-r101

extract:
  step: 1 # exact shapes, as the reference protocol has them

train:
  data: data/sfm120k
  mode: full
  loss: contrastive
  margin: 0.85 # unconfirmed
  size: 512 # unconfirmed
  negatives: 5 # unconfirmed
  batch: 5 # unconfirmed
  backbone_rate: 1.0e-6 # unconfirmed
  p_rate: 1.0e-5 # unconfirmed
  attention_rate: 1.0e-3 # unconfirmed
  weight_decay: 1.0e-4 # unconfirmed
  epochs: 60 # unconfirmed
  patience: 60 # no early stop; the best epoch is still the one kept
  pairs: 2000
  pool: 20000
  crop: 1.0 # no augmentation, as in cirtorch
  flip: false
  jitter: 0.0

whiten:
  method: learned
  data: data/sfm120k
  shrinkage: 0

evaluate:
  datasets: [data/roxford5k, data/rparis6k]
