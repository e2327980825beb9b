"""From pictures to descriptors, on the fastest path that the hardware has."""
