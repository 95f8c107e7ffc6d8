"""The classification readout: a linear head on the mean of each text's hidden states."""
