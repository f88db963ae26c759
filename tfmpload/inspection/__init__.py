"""Looking at the data: `check` and its report, and the pictures of `Loader.show`."""
