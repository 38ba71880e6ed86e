# conda env create -f environment.yml && conda activate kernelext && jupyter lab notebooks/01_tour.ipynb
name: kernelext
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - nodejs>=20
  - cxx-compiler
  - pip
  # Beside jax, conda-forge's own torch resolves to 2.10, which is too old.
  - pip:
      - --editable .[all]
