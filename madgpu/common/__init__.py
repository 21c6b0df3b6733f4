"""What every folder uses: errors, options, limits, SQL names and private files."""
