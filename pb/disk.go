package pb

// DiskStalled is the disk pressure of a node whose disk does not answer. Such a node acknowledges
// nothing, and so may count as not connected although its heartbeats arrive. The text is stored.
const DiskStalled = "the disk of its data directory does not answer"
