stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - load_safetensors: path
  - map: tests.release.test_format_1:draw
split: train
val_fraction: 0.25
exclude: ${oc.env:STORED}/report.jsonl
batch_size: 3
drop_last: true
