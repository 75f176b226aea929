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

func (k Key) cipher() (cipher.AEAD, error) {
	block, err := aes.NewCipher(k)
	if err != nil {
		return nil, fmt.Errorf("the cluster's key for secrets is damaged: %w", err)
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Seal encrypts items so that they open under that name and no other.
func (k Key) Seal(name string, items map[string]string) ([]byte, error) {
	aead, err := k.cipher()
	if err != nil {
		return nil, err
	}
	plain, err := proto.Marshal(&pb.Items{Items: items})
	return aead.Seal(nil, nil, plain, []byte(name)), err
}

// Open is the inverse of Seal.
func (k Key) Open(name string, sealed []byte) (map[string]string, error) {
	aead, err := k.cipher()
	if err != nil {
		return nil, err
	}
	plain, err := aead.Open(nil, nil, sealed, []byte(name))
	if err != nil {
		return nil, fmt.Errorf("the variable %s cannot be decrypted: %w", name, err)
	}
	items := &pb.Items{Items: map[string]string{}}
	return items.Items, proto.UnmarshalOptions{Merge: true}.Unmarshal(plain, items)
}
