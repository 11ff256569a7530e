"""The paper's decoder, whose queries are unordered point sets."""
