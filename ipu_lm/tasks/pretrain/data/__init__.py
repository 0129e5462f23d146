"""Pre-training data: from text or stored records to masked examples, one step at a time."""
