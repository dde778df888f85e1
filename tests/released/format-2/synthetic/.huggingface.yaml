configs:
- config_name: default
  data_files:
  - split: train
    path: train-*.tar
dataset_info:
  features:
  - name: pre.png
    dtype: image
  - name: post.png
    dtype: image
  - name: mask.png
    dtype: image
  - name: valid.png
    dtype: image
  - name: json
    dtype: json
  - name: __key__
    dtype: string
  - name: __url__
    dtype: string
