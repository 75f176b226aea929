// Package keyring encrypts a variable's items for the store.
package keyring

import (
	"crypto/aes"
	"crypto/cipher"
	"fmt"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// Key is the cluster's key for secrets, which only members hold.
type Key []byte

func (k Key) aead() (cipher.AEAD, error) {
	block, err := aes.NewCipher(k)
	if err != nil {
		return nil, fmt.Errorf("the cluster's key for secrets is damaged: %w", err)
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Seal encrypts items so that they open under the given name and no other.
func (k Key) Seal(name string, items map[string]string) ([]byte, error) {
	aead, err := k.aead()
	if err != nil {
		return nil, err
	}
	plaintext, err := proto.Marshal(&pb.Items{Items: items})
	if err != nil {
		return nil, err
	}
	return aead.Seal(nil, nil, plaintext, []byte(name)), nil
}

// Open is the inverse of Seal. The map that it returns is not nil, even if it is empty.
func (k Key) Open(name string, sealed []byte) (map[string]string, error) {
	aead, err := k.aead()
	if err != nil {
		return nil, err
	}
	plaintext, err := aead.Open(nil, nil, sealed, []byte(name))
	if err != nil {
		return nil, fmt.Errorf("the variable %s cannot be decrypted: %w", name, err)
	}

	items := &pb.Items{Items: map[string]string{}}
	if err := (proto.UnmarshalOptions{Merge: true}).Unmarshal(plaintext, items); err != nil {
		return nil, err
	}
	return items.Items, nil
}

// Ring is the keys that a variable may be sealed under while they are rotated. The first is the present one.
type Ring [][]byte

// Seal encrypts items under the present key.
func (r Ring) Seal(name string, items map[string]string) ([]byte, error) {
	return Key(r[0]).Seal(name, items)
}

// Open decrypts items with whichever key fits.
func (r Ring) Open(name string, sealed []byte) (items map[string]string, err error) {
	for _, key := range r {
		items, err = Key(key).Open(name, sealed)
		if err == nil {
			break
		}
	}
	return items, err
}

// Reseal returns what is sealed, under the present key. It returns nil if it is under that already.
func (r Ring) Reseal(name string, sealed []byte) ([]byte, error) {
	if _, err := Key(r[0]).Open(name, sealed); err == nil {
		return nil, nil
	}
	items, err := r.Open(name, sealed)
	if err != nil {
		return nil, err
	}
	return r.Seal(name, items)
}
