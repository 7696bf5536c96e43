"""What every other package needs: errors, settings, hashes, stored records, safe writes, plug-ins and the console."""
