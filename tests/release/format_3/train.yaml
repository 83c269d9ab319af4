# The records have no key, and those of one file are a group.
stages:
  - read_manifest: { path: "${oc.env:STORED}/records.csv", paths: file }
  - cast: { dtype: { id: int64 } }
  - map: tests.release.runs:add_draws
  - select: [id, drawn, __key__]
split: train
val_fraction: 0.4
batch_size: 3
noise_by: key
