"""From a machine to a schedule: kernel calls as data. Nothing here knows C."""
