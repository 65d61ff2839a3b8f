# The hooks run the tools of the `dev` extra, so they check what CI checks.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types: [python]
      - id: lint-imports
        name: import-linter
        entry: lint-imports
        language: system
        files: ^gradoracle/
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^gradoracle/
        pass_filenames: false
