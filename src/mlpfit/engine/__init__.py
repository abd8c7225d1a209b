"""The compiled programs, and the state that they advance on the device."""
