"""The pretrained adapter `logic`: its files, its abstention, and its conversion for fine-tuning."""
