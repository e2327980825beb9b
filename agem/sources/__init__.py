"""Where photos come from: listings, inventories and label tables."""
