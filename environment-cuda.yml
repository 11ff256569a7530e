# For a machine with an NVIDIA GPU. The Makefile adds PyTorch, nvcc and the other libraries from PyPI, and then
# runs tools/install_detectron2.py. See docs/installation.md.
name: d2q
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14  # as in .python-version
  - cxx-compiler
  - gxx<16  # nvcc 13 rejects later versions
  - pip
