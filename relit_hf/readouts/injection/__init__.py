"""The injection readout: the block runs between the upper frozen layers and adds to the residual stream."""
