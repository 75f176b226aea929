package artifact

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"time"

	"muster/internal/base/textfmt"
	"muster/pb"
)

const maxRedirects = 10

// stageHTTP downloads the source, and unpacks it into staging.
func (req Request) stageHTTP(ctx context.Context, staging *os.Root) error {
	spec := req.Spec
	source, err := url.Parse(spec.Source)
	if err != nil || !isHTTP(source) {
		return errors.New("the source is not an http or https URL")
	}
	sourceName := path.Base(source.Path)
	format, stem, err := detectFormat(sourceName, spec.Archive)
	if err != nil {
		return err
	}

	wantsDir := spec.Mode == pb.Artifact_dir || spec.Subdirectory != ""
	if wantsDir && !format.isArchive() {
		return errors.New(`a directory was asked for, and the source is no archive; ` +
			`if it is one, say which in options { archive = "tar.gz" }`)
	}

	// fileName is what the download is called if it is not an archive.
	fileName := cmp.Or(spec.Filename, stem)
	if spec.Mode == pb.Artifact_file {
		fileName = "file" // Any name will do, as the destination names the copy.
	}
	validName := filepath.IsLocal(fileName) && fileName != "."
	if !validName && !format.isArchive() {
		return errors.New(`the URL does not end in a file's name; set mode = "file" and name it in destination`)
	}

	file, err := os.Create(filepath.Join(req.Scratch, "download"))
	if err != nil {
		return err
	}
	defer file.Close()
	if err := req.download(ctx, file, sourceName); err != nil {
		return err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	w := &writer{ctx: ctx, root: staging, limits: req.Limits}
	return w.unpack(file, format, fileName)
}

func isHTTP(u *url.URL) bool { return u.Scheme == "http" || u.Scheme == "https" }

// download writes the source to file, and verifies its checksum if it has one. name is what a list of checksums calls it.
func (req Request) download(ctx context.Context, file io.Writer, name string) error {
	want, err := req.wantedChecksum(ctx, name)
	if err != nil {
		return err
	}
	if want == "" {
		return req.copyURL(ctx, file, req.Spec.Source, req.Limits.Bytes)
	}

	digest := hashByHexLen[len(want)]()
	if err := req.copyURL(ctx, io.MultiWriter(file, digest), req.Spec.Source, req.Limits.Bytes); err != nil {
		return err
	}
	if got := hex.EncodeToString(digest.Sum(nil)); got != want {
		return fmt.Errorf("wrong checksum: the download has %s, and the job asks for %s", got, want)
	}
	return nil
}

// copyURL copies the content at address to w. It fails if that is more than limit bytes, or if the server stalls.
func (req Request) copyURL(ctx context.Context, w io.Writer, address string, limit int64) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stallTimer := time.AfterFunc(req.Limits.Stall, func() {
		cancel(fmt.Errorf("the server sent nothing for %s", textfmt.Duration(req.Limits.Stall)))
	})
	defer stallTimer.Stop()

	response, err := req.get(ctx, address)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err // The URL may hold a token.
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	}
	if response.ContentLength > limit {
		return errTooLarge(limit)
	}

	body := hookReader{Reader: response.Body, beforeRead: func() error {
		stallTimer.Reset(req.Limits.Stall)
		return nil
	}}
	n, err := io.Copy(w, io.LimitReader(body, limit+1))
	if n > limit {
		return errTooLarge(limit)
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// get sends a GET request, and follows redirects.
func (req Request) get(ctx context.Context, address string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}

	// The headers go to the source's host alone: not to one that it redirects to, nor to one that has the checksums.
	source, _ := url.Parse(req.Spec.Source) // stageHTTP has checked it.
	setHeaders := func(r *http.Request) {
		for name, value := range req.Spec.Headers {
			r.Header.Del(name)
			if r.URL.Host == source.Host {
				r.Header.Set(name, value)
			}
		}
	}
	setHeaders(request)

	client := http.Client{
		Transport: &http.Transport{
			Proxy:              http.ProxyFromEnvironment,
			DisableKeepAlives:  true,
			DisableCompression: true,
			TLSClientConfig:    &tls.Config{InsecureSkipVerify: req.Spec.Insecure},
		},
		CheckRedirect: func(next *http.Request, earlier []*http.Request) error {
			if len(earlier) == maxRedirects {
				return fmt.Errorf("the server redirected %d times", maxRedirects)
			}
			setHeaders(next)
			return nil
		},
	}
	return client.Do(request)
}
