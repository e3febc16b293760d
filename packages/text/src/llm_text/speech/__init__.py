"""Speech to text: reading recordings, cutting them into pieces, and transcribing those."""
