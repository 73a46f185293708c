# conda env create -f environment.yml
# The releases come from the `workbench` list in pyproject.toml, as they do for make.
name: firstbad
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[workbench]
