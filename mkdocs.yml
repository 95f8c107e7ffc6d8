site_name: relit-hf
theme: readthedocs
nav:
  - index.md
  - Guides:
      - chat.md
      - from_peft.md
      - train.md
      - classify.md
      - answer.md
      - understand.md
      - share.md
      - multiple_adapters.md
      - deploy.md
      - ready.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/config.md
      - reference/data.md
      - reference/training.md
      - reference/generating.md
      - reference/files.md
      - reference/backbones.md
  - Background:
      - design.md
      - links.md
      - paper.md
      - versus_lora.md
      - results.md
      - speed.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
validation:
  omitted_files: warn
  links:
    # Pages also link to files outside docs/. tests/test_examples.py checks every link and anchor.
    not_found: ignore
