"""Sources without a length, their mixing and their packing: what is planned as it is read."""
