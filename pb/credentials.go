package pb

import "slices"

// KeyRotation is the feature of a node that can follow a change of the cluster's keys.
const KeyRotation = "key-rotation"

// Rotating reports whether these keys are in use, and the ones before them are still accepted. Only a member's can be.
func (c *Credentials) Rotating() bool { return c.GetPeerLink() != nil }

// SecretKeys returns every key that a variable may be sealed under. The first is the one to seal with.
func (c *Credentials) SecretKeys() [][]byte {
	keys := slices.Concat([][]byte{c.SecretKey}, c.OldSecretKeys)
	if c.Next != nil {
		keys = append(keys, c.Next.SecretKey)
	}
	return keys
}
