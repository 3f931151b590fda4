"""From nothing to a secured fleet: `meshd init`, `install` and `doctor`."""
