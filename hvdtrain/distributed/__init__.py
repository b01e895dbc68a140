"""What a rank uses: the world, its device, the start-up checks and the watchdog."""
