"""Non-uniform FFTs whose plans follow the data from device to device."""
