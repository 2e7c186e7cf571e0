"""The linear noise approximation at rest, with delays of any distribution."""
