"""What commands print: tables, results, progress and the screen of `top`."""
