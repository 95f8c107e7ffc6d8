"""The data generator and the training command of the pretrained adapter `logic`."""
