package artifact

import (
	"cmp"
	"context"
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"strings"
	"time"

	"muster/internal/base/textfmt"
)

const maxSumsBytes = 1 << 20

// hashes goes by the number of hex digits, which tells them apart.
var hashes = map[int]func() hash.Hash{32: md5.New, 40: sha1.New, 64: sha256.New, 128: sha512.New}

// download fills file, checks it and rewinds it. name is what a list of sums calls it.
func (req Request) download(ctx context.Context, file *os.File, name string) error {
	want, err := req.wantedSum(ctx, name)
	if err != nil {
		return err
	}
	if want == "" {
		err = req.copyURL(ctx, file, req.Spec.Source, req.Limits.Bytes)
	} else {
		sum := hashes[len(want)]()
		err = req.copyURL(ctx, io.MultiWriter(file, sum), req.Spec.Source, req.Limits.Bytes)
		if got := hex.EncodeToString(sum.Sum(nil)); err == nil && got != want {
			err = fmt.Errorf("wrong checksum: the download has %s, and the job asks for %s", got, want)
		}
	}
	if err == nil {
		_, err = file.Seek(0, io.SeekStart)
	}
	return err
}

// wantedSum returns hex digits, or nothing if there is no checksum.
func (req Request) wantedSum(ctx context.Context, name string) (string, error) {
	if req.Spec.Checksum == "" {
		return "", nil
	}
	sum := req.Spec.Checksum[strings.Index(req.Spec.Checksum, ":")+1:]
	if strings.HasPrefix(req.Spec.Checksum, "file:") {
		var list strings.Builder
		if err := req.copyURL(ctx, &list, sum, maxSumsBytes); err != nil {
			return "", fmt.Errorf("its checksums at %s: %w", Name(sum), err)
		}
		if sum = findSum(list.String(), name); sum == "" {
			return "", fmt.Errorf("its list of checksums has none for %s", name)
		}
	}
	if _, err := hex.DecodeString(sum); err != nil || hashes[len(sum)] == nil {
		return "", errors.New("its checksum is not one of md5, sha1, sha256 or sha512 in hex digits")
	}
	return strings.ToLower(sum), nil
}

// findSum reads lines of "SUM  NAME" or "SHA256 (NAME) = SUM", or a sum alone.
func findSum(list, name string) string {
	if alone := strings.Fields(list); len(alone) == 1 {
		return alone[0]
	}
	for line := range strings.Lines(list) {
		switch f := strings.Fields(line); {
		case len(f) == 2 && path.Base(strings.TrimPrefix(f[1], "*")) == name:
			return f[0]
		case len(f) == 4 && path.Base(strings.Trim(f[1], "()")) == name:
			return f[3]
		}
	}
	return ""
}

func (req Request) copyURL(ctx context.Context, to io.Writer, address string, limit int64) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	stall := time.AfterFunc(req.Limits.Stall, func() { end(fmt.Errorf("the server sent nothing for %s", textfmt.Duration(req.Limits.Stall))) })
	defer stall.Stop()

	response, err := req.open(ctx, address)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	if response.ContentLength > limit {
		return tooLarge(limit)
	}
	alive := func() error { stall.Reset(req.Limits.Stall); return nil }
	n, err := io.Copy(to, io.LimitReader(watched{response.Body, alive}, limit+1))
	if n > limit {
		return tooLarge(limit)
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

func (req Request) open(ctx context.Context, address string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	// The headers are for the source's host: not for one that it redirects to, or that has the sums.
	source, _ := url.Parse(req.Spec.Source)
	addHeaders := func(r *http.Request) {
		for name, value := range req.Spec.Headers {
			if r.Header.Del(name); r.URL.Host == source.Host {
				r.Header.Set(name, value)
			}
		}
	}
	addHeaders(request)
	client := http.Client{
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, DisableCompression: true,
			TLSClientConfig: &tls.Config{InsecureSkipVerify: req.Spec.Insecure},
		},
		CheckRedirect: func(next *http.Request, earlier []*http.Request) error {
			if addHeaders(next); len(earlier) == 10 {
				return errors.New("the server redirected 10 times")
			}
			return nil
		},
	}
	return client.Do(request)
}

// watched calls a function before each read, which may fail it.
type watched struct {
	io.Reader
	before func() error
}

func (w watched) Read(p []byte) (int, error) {
	if err := w.before(); err != nil {
		return 0, err
	}
	return w.Reader.Read(p)
}
