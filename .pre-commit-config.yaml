# The checks of .ci/run, from the checkout's own .venv, so that the versions are the same.
# To set it up: scripts/install lint && .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy --strict ntbench
        language: system
        files: (\.py|^pyproject\.toml)$
        exclude: ^tests/
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: (\.py|^pyproject\.toml)$
        exclude: ^tests/
        pass_filenames: false
