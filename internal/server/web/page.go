package web

import (
	"errors"
	"html/template"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// page is a template with its data.
type page struct {
	Title string
	// Section is the path of the page's entry in the menu.
	Section  string
	template string
	data     any
}

// pageBuilder fetches the data of a page. If it returns an error, a page about that is shown instead.
type pageBuilder func(*request) (page, error)

// layoutView is the data of the template "layout", which is around every page.
type layoutView struct {
	page
	User user
	// Search is the text in the search field.
	Search string
	// Incomplete says that there was no leader, so that the menus and the title lack what only it can say.
	Incomplete bool
	// Main is the page's own template, rendered.
	Main template.HTML
}

func (c *console) pageHandler(build pageBuilder) http.HandlerFunc {
	return func(w http.ResponseWriter, httpRequest *http.Request) {
		s, err := c.sessionOf(httpRequest)
		if err == nil && httpRequest.Header.Values(sessionKeyHeader) == nil {
			// This is the browser's own request, or one of a server that has been sent the cookie.
			c.writeHTML(w, http.StatusOK, "shell", nil)
			return
		}
		if err == nil {
			err = s.checkKey(httpRequest)
		}

		isStream := httpRequest.Header.Get("Accept") == eventStreamType
		why, ended := errors.AsType[ending](err)
		switch {
		case ended && isStream: // A redirect would mean nothing to the script that reads it.
			startStream(w, eventStreamType)
			_ = sendEvent(w, eventSignedOut, "")
			return
		case ended:
			redirectToSignIn(w, httpRequest, why)
			return
		}

		r, cancel := c.newRequest(httpRequest, s)
		defer cancel()
		if isStream {
			r.streamPage(w, build)
			return
		}
		layout, err := r.render(build)
		if status.Code(err) == codes.Unauthenticated {
			redirectToSignIn(w, httpRequest, s.whyRefused())
			return
		}
		c.writeHTML(w, httpStatusOf(err), "layout", layout)
	}
}

// render builds a page and renders its template. It always returns a page to
// show. If it also returns an error, the page is about that error.
func (r *request) render(build pageBuilder) (layoutView, error) {
	r, cancel := r.withCallTimeout()
	defer cancel()

	p, err := r.buildPage(build)
	if err != nil {
		p = errorPage(err)
	}
	main, templateErr := r.executeTemplate(p.template, p.data)
	if templateErr != nil {
		err = templateErr
		p = errorPage(err)
		main, _ = r.executeTemplate(p.template, p.data)
	}

	// A template has made main, so it is safe as HTML.
	layout := layoutView{page: p, User: r.user, Main: template.HTML(main), Incomplete: isLeaderUnreachable(err)}
	if r.httpRequest.URL.Path == "/search" {
		layout.Search = r.formValue("q")
	}
	return layout, err
}

func (r *request) buildPage(build pageBuilder) (page, error) {
	if err := r.loadUser(); err != nil {
		return page{}, err
	}
	return build(r)
}

// errorView is the data of the template "error".
type errorView struct{ Title, Message, Advice string }

func errorPage(err error) page {
	view := errorView{Message: status.Convert(err).Message()}
	switch {
	case isLeaderUnreachable(err):
		view.Title = "The cluster has no leader"
		view.Advice = "Tasks keep running, but nothing can be read or changed until more than half of the voters " +
			"can reach each other. This page comes back by itself."
	case status.Code(err) == codes.NotFound:
		view.Title = "Not found"
	case status.Code(err) == codes.PermissionDenied:
		view.Title = "Not for this token"
	default:
		view.Title = "This cannot be shown"
	}
	return page{Title: view.Title, template: "error", data: view}
}

func notFoundPage(*request) (page, error) {
	return page{}, status.Error(codes.NotFound, "the console has no page at this address")
}
