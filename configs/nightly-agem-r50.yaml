# agem serve PHOTOS --store STORE --config configs/nightly-agem-r50.yaml
preset: agem-r50

evaluate:
  # Benchmarks that every run must hold its mAP on, such as [data/roxford5k, data/rparis6k]
  # after `agem datasets fetch`, or a folder of your own with one subfolder for each label.
  datasets: []
  probes: 32

gate:
  max_map_drop: 0.02
  min_recall: 0.9

serve:
  cron: "0 2 * * *"
  timezone: UTC
