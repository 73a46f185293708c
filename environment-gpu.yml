# conda env create -f environment-gpu.yml
# The workbench, with standard TensorRT beside TensorRT-RTX. pip's torch is a CUDA build on Linux.
name: firstbad-gpu
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[workbench,tensorrt]
