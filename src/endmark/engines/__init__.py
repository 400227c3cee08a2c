"""Engine profiles: from what was read to the contract that an engine will really apply."""
